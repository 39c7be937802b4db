"""Keeps requests and their answers in a folder, and reads them again.

A request fills a `Recording`. Its worker's `Recorder` buffers the finished row, and a thread gives
it to the `Writer`. Each file has one writer, and readers never write, so no lock has to hold
between hosts. Space is freed by removing whole files.
"""
