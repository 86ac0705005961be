"""The ingest service, which queues spectrum streams, link frames and live scans, and stores surveys."""
