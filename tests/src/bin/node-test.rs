//! `make node-test`, after `tests/node/build` and `make dist`. `tests/node/run` starts it.

fn main() {
    spokesync_tests::node::run();
}
