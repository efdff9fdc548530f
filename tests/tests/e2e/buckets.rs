//! An S3 server on loopback, whose one login is `user` with the secret `secret`.

use std::fs;

use object_store::{
    ObjectStoreExt,
    aws::{AmazonS3, AmazonS3Builder},
};
use serde_json::json;
use spokesync_tests::{
    Daemon, Lab, block_on, eventually, free_address, isolated, kubernetes_path, search_path,
};

const PORT_FLAGS: [&str; 8] = [
    "s3.port",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];
const FLAGS: &str = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.raftHashicorp \
                     -master.electionTimeout=1s -master.volumeSizeLimitMB=10 -volume.max=20 -s3 -s3.config=s3.json \
                     -s3.port.iceberg=0";

pub struct S3 {
    pub endpoint: String,
    pub bucket: AmazonS3,
    _server: Daemon,
}

impl S3 {
    /// Returns when the bucket takes objects. It then has one, named `first`.
    pub fn start(lab: &Lab, bucket: &str) -> Self {
        let folder = tempfile::tempdir_in(lab.folder()).unwrap().keep();
        let login = json!({"accessKey": "user", "secretKey": "secret"});
        let identity =
            json!({"name": "lab", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(folder.join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
        let ports = PORT_FLAGS.map(|_| free_address().port());
        let mut command = isolated(&kubernetes_path("weed"));
        command.env("PATH", search_path()).env("HOME", &folder).current_dir(&folder).args(FLAGS.split(' '));
        command.args(PORT_FLAGS.iter().zip(ports).map(|(flag, port)| format!("-{flag}={port}")));
        let mut server = lab.spawn("weed", command);

        let endpoint = format!("http://127.0.0.1:{}", ports[0]);
        let builder =
            AmazonS3Builder::new().with_endpoint(&endpoint).with_allow_http(true).with_bucket_name(bucket);
        let bucket = builder.with_access_key_id("user").with_secret_access_key("secret").build().unwrap();
        eventually(|| {
            server.assert_running();
            block_on(bucket.put(&"first".into(), "here".into())).map_err(|error| error.to_string())
        });
        Self { endpoint, bucket, _server: server }
    }
}
