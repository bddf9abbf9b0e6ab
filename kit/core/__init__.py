"""The records and protocols that training, environments and backends share. Nothing here imports torch."""
