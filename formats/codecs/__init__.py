"""What several formats share. A codec is no format, and imports none."""
