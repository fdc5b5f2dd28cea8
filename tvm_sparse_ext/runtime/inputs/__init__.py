"""From the forms in which callers have inputs to the arrays that a model takes."""
