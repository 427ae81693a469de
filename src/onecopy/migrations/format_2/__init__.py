"""How formats 1 and 2 told one computation from another.

These only compute the keys of what is already stored, with all their blind spots. Never mend or extend them.
"""
