//! gyre's graph IR, device interface, router and memory plan.
