"""Everything that relies on the private parts of torch, Lightning or transformers.

A new release of those libraries may move what is used here. Each module then goes on without it,
and warns if the user loses something by that. Look here first when an upgrade breaks a test.
"""
