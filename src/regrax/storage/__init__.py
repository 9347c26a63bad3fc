"""Results as plain data: the state that files and pickles hold, whatever the classes are called."""
