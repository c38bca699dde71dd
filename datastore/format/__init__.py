"""A store on disk: its schema, reading, verifying and migrations."""
