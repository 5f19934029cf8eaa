"""The one way in which kernels and their steps fail.

A function that can fail returns a status: OK, or a positive constant whose name says what went
wrong. If it has results too, it returns `(status, *results)`. No result doubles as a status, so
none is -1, negated or past the end to mean failure. After a failure, the results mean nothing
unless the docstring says that they tell where it happened.

A caller passes on any status that it does not handle, and Python turns it into an error. An
ordinary answer is no failure: a question may return False, and a search NOT_FOUND.
"""

OK = 0
