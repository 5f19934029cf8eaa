"""Compiled readers and writers of TFRecord framing and of the protobuf messages inside it.

Every Span that these kernels parse must have 8 readable bytes before it, since `wire.last_bytes`
loads a short value as the word that ends with it. A record's payload has its header there. Scratch
space and a KeyTable's names start a word into their arrays for this reason.
"""
