//! Certificates for servers on loopback.

use std::path::Path;
use std::process::Command;

/// Makes `NAME.crt` and `NAME.key`, signed by `authority` or else by itself.
pub fn certify(folder: &Path, name: &str, subject: &str, digest: &str, authority: Option<&str>) {
    let mut arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -{digest} -subj /CN={subject} \
         -keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1"
    );
    if let Some(authority) = authority {
        arguments += &format!(" -CA {authority}.crt -CAkey {authority}.key -addext basicConstraints=CA:FALSE");
    }
    let output = Command::new("openssl").args(arguments.split_whitespace()).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
