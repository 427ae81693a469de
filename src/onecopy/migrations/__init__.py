"""All that reads what earlier releases stored: their kept caches, and their pickles.

The rest of onecopy enters only through the imports that pyproject.toml lists: from an old pickle, or when a
directory keeps a cache of an older format and no current one is found. Keys and names here are those of
stored data, so they never change.
"""
