"""What a request costs the proxy in CPU time, beside a bare relay."""
