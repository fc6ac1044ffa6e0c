"""Target detection, code generation and audits for the build. Internal, and not installed."""
