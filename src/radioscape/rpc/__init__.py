"""Conversion between protobuf messages and the library's types, for the client and the services."""
