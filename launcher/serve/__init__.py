"""The inference server. Shipped to hosts, where it runs as an ordinary job."""
