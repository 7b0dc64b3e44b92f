"""What a warm step costs the host, measured with no GPU."""
