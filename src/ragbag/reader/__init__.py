"""The one reader of files. A format only says where values lie.

format          `rb.Format`: what a format must do, and the spans and strides that it gives
backend         what the reader asks of a format, and the Locator that runs its kernel
file_source     the Source: what is known of the files as a whole, and how to open them again
file_reader     its half that builds batches, and measuring, which finds the lengths of values
fields          chooses, widens and checks the fields of all the files
shards          the loaded parts of the files; `residency` says which stay loaded
spans           the backend of every format that has no kernel of its own
decode          JSON, pictures, sounds and dtypes, after gathering
"""
