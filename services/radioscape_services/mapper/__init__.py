"""The mapper service, which builds and versions radio maps, and locates devices and emitters."""
