//! The options that redis-py takes in a URL, in our terms.

use store_core::backend::bad_url;
use store_core::{Result, StoreUrl};

const UNVERIFIED: &str = "the server's certificate and name are always verified; to trust your own authority, write ca=FILE";

/// Gives `url` with our option beside each of redis-py's. One that cannot be followed is an error.
pub(crate) fn translate(url: &StoreUrl) -> Result<StoreUrl> {
    let mut ours = url.clone();
    for (name, _) in url.options() {
        let refuse = |advice| {
            Err(bad_url(format!(
                "cannot follow the option {name}: {advice}"
            )))
        };
        let text = || url.option(name).unwrap_or_default();
        let is_on = || Ok::<_, store_core::Error>(url.bool_option(name)? == Some(true));
        let is_required =
            || ["required", "cert_required", "2"].contains(&&*text().trim().to_lowercase());
        let (our_name, value) = match name {
            "ssl" => ("tls", is_on()?.to_string()),
            "ssl_ca_certs" => ("ca", text().to_owned()),
            "ssl_certfile" => ("cert", text().to_owned()),
            "ssl_keyfile" => ("key", text().to_owned()),
            "ssl_cert_reqs" if is_required() => ("tls", true.to_string()),
            "ssl_check_hostname" if is_on()? => ("tls", true.to_string()),
            "ssl_cert_reqs" | "ssl_check_hostname" | "ssl_ca_path" | "ssl_ca_data" => {
                return refuse(UNVERIFIED);
            }
            "ssl_password" => return refuse("write key=FILE, with a key that is not encrypted"),
            "protocol" if text().trim() == "3" => continue,
            "protocol" => return refuse("only RESP3 is spoken, so leave it out"),
            "socket_timeout" | "socket_connect_timeout" => {
                return refuse(
                    "write timeout=DURATION, the deadline of opening and of each call, waits included",
                );
            }
            "retry_on_timeout" | "retry_on_error" => {
                return refuse("write reconnect=DURATION, for how long a call is tried again");
            }
            "socket_keepalive" | "health_check_interval" | "max_connections" | "client_name" => {
                return refuse("a handle manages its own connections, so leave it out");
            }
            "decode_responses" | "encoding" => return refuse("values are bytes, so leave it out"),
            _ => continue,
        };
        let given = match our_name {
            "tls" => ours.bool_option(our_name)?.map(|is_on| is_on.to_string()),
            _ => ours.option(our_name).map(str::to_owned),
        };
        if given.is_some_and(|given| given != value) {
            return Err(bad_url(format!("the option {name} contradicts {our_name}")));
        }
        ours = ours.with_option(our_name, value);
    }
    Ok(ours)
}
