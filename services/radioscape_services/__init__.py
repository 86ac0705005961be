"""The gRPC services: thin shells around the library."""
