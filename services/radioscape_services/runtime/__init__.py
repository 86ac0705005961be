"""Infrastructure shared by all services: settings, Redis access, queues, leases, interceptors and telemetry."""
