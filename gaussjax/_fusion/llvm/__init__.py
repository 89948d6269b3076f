"""A program's arithmetic as LLVM IR. Loading, storing and launching belong to each device."""
