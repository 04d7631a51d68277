"""What a SQL database holds, as frozen data: read by source, used by translate and codec."""
