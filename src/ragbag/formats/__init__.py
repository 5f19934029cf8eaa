"""File formats. Each folder says where its files' values lie, and how to write them."""
