"""Where bytes live: finding files, mapping them, caching them and publishing new ones."""
