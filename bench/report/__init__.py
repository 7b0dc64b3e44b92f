"""Everything that needs a GPU, in one offline command."""
