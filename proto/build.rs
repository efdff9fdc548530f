fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // `protox` is a protobuf compiler written in Rust, so building needs no `protoc`.
    let files = [
        "spokesync/link/v1/link.proto",
        "spokesync/link/v1/inspect.proto",
        "spokesync/expander/v1/expander.proto",
        "sops/keys.proto",
    ];
    let descriptors = protox::compile(files, ["proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .codec_path("crate::codec::SmallBuffers")
        .compile_fds(descriptors)?;
    Ok(())
}
