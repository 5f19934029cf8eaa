"""Compiled readers and writers of TFRecord framing and of the protobuf messages inside it.

Every range that these kernels read has at least 8 readable bytes before it (a record's header, or
the padding of a buffer), so a short value is loaded as the word that ends with it.
"""
