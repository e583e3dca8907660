"""What the fork server of the `ranks` pool loads once, and every rank then has.

The server passes over a module that cannot be imported, such as `frameworks` where NeMo is not installed.
"""
