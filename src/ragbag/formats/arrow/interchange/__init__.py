"""Between flat columns and the Arrow arrays that other libraries make and expect."""
