"""The backends, none of which imports another, and the selector that picks among them.

A GPU backend is a package with `unavailable_reason(device)` and two modules, `ragged` and `lists`.
They have the functions of `common.RaggedMethod` and `common.ListMethod`.
"""
