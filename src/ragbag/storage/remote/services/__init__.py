"""What is particular to each kind of store. Each module is imported when a URL needs it."""
