"""Times gyre beside a peer backend in llama.cpp, over today's models and the ways in which people run them."""
