"""The web console: a client of the gRPC API, which the browser polls."""
