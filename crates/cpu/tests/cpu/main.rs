//! Checks the CPU back end against the references, on every instruction set that this processor has.

mod table;
