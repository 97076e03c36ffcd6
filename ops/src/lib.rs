//! What gyre's ops mean: tensor types, shape rules and a scalar reference.
