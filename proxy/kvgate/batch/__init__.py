"""`kvgate batch`: runs a file in OpenAI's batch format through kvgate, as one of its clients.

`job` shows the whole way. The input is read once to check it (`source`, `lines`), and from then on
only each line's place in the file is kept. `order` puts lines with a shared prefix side by side,
`sender` sends them as fast as the `window` allows, and `replies` says what each reply means.

The output (`results`, `rows`) is the job's only state. A row's id is a digest of its request, so
a later run can tell from the two files alone what is left to do.
"""
