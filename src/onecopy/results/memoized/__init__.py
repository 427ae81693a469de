"""`memoize`: the results of many small calls, held once per machine."""
