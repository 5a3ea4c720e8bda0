use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC};

use super::duration::parse_duration;
use super::endpoint::Endpoint;
use super::options::Options;
use super::percent::escape;
use super::secrets::{Secrets, is_secret, shown_value};
use crate::error::bad_url;
use crate::info::DEFAULT_TIMEOUT;
use crate::text::HIDDEN;
use crate::{Result, StoreInfo};

/// A store's address and options: `scheme://[user:password@]hosts[/path][?name=value&...]`.
///
/// It remembers which options were asked for, so that [`finish`](Self::finish) can reject the
/// rest. `Display` and `Debug` hide the password.
///
/// ```
/// # use std::time::Duration;
/// # use store_core::StoreUrl;
/// let url: StoreUrl = "Demo://me:secret@a:1,[::1]:2/?timeout=5s&depth=3".parse()?;
/// assert_eq!(url.endpoints(None)?[1].host(), "::1");
/// assert_eq!(url.parsed_option::<u8>("depth")?, Some(3));
///
/// let info = url.finish()?;
/// assert_eq!(info.timeout(), Duration::from_secs(5));
/// assert_eq!(info.url(), "demo://me:***@a:1,[::1]:2?timeout=5s&depth=3");
/// # Ok::<(), store_core::Error>(())
/// ```
#[derive(Clone)]
pub struct StoreUrl {
    pub(super) scheme: String,
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
    pub(super) authority: String,
    pub(super) path: String,
    pub(super) options: Options,
    pub(super) visitor: bool,
    pub(super) taken_prefix: Option<String>,
}

impl StoreUrl {
    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The user name, decoded.
    pub fn username(&self) -> Option<&str> {
        self.username.as_deref()
    }

    /// The password, decoded.
    pub fn password(&self) -> Option<&str> {
        self.password.as_deref()
    }

    /// What stands between the credentials and the path, decoded. For most schemes that is the
    /// hosts, which [`endpoints`](Self::endpoints) parses.
    pub fn authority(&self) -> &str {
        &self.authority
    }

    /// The path, decoded, without trailing slashes. It is empty or starts with a slash.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The comma-separated hosts, of which there is at least one. Without a `default_port`, each
    /// must have a port.
    pub fn endpoints(&self, default_port: Option<u16>) -> Result<Vec<Endpoint>> {
        let hosts = self.authority.split(',');
        hosts
            .map(|host| Endpoint::parse(host.trim(), default_port, &self.scheme))
            .collect()
    }

    /// The absolute path that a URL such as `file:///tmp/store` names.
    pub fn file_path(&self) -> Result<PathBuf> {
        self.reject_credentials()?;
        let Self {
            scheme,
            authority,
            path,
            ..
        } = self;
        if !authority.is_empty() && !authority.eq_ignore_ascii_case("localhost") {
            let fix = match authority.as_str() {
                "." | ".." | "~" => format!("{scheme}:///path/to{path}"),
                _ => format!(
                    "{scheme}:///{authority}{path} or {scheme}:///path/to/{authority}{path}"
                ),
            };
            return Err(bad_url(format!(
                "{scheme}:// needs an absolute path, so three slashes: write {fix}"
            )));
        }
        if path.is_empty() {
            return Err(bad_url(format!(
                "the URL names no file; write {scheme}:///path/to/file"
            )));
        }
        Ok(PathBuf::from(path))
    }

    /// Fails if the URL has a user or a password, for a scheme that has no use for them.
    pub fn reject_credentials(&self) -> Result<()> {
        if self.username.is_none() && self.password.is_none() {
            return Ok(());
        }
        let scheme = &self.scheme;
        Err(bad_url(format!("{scheme}:// takes no user or password")))
    }

    /// Fails if the URL has a path, for a scheme that has no use for one.
    pub fn reject_path(&self) -> Result<()> {
        if self.path.is_empty() {
            return Ok(());
        }
        Err(bad_url(format!(
            "{}:// takes no path; for a namespace write ?prefix={}",
            self.scheme,
            self.path.trim_start_matches('/')
        )))
    }

    /// The value of an option, decoded. Asking makes the name known, whether or not it is set.
    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.read(name)
    }

    /// All options, decoded and in their order. Listing them makes no name known.
    #[doc(hidden)]
    pub fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.options.pairs().iter()).map(|(name, value)| (&**name, &**value))
    }

    /// An option, parsed by its type.
    pub fn parsed_option<T: FromStr<Err: fmt::Display>>(&self, name: &str) -> Result<Option<T>> {
        self.option_with(name, T::from_str)
    }

    /// An option that is `true` or `false`. It also takes `1`, `0`, `yes`, `no`, `on` and `off`,
    /// in any letter case.
    pub fn bool_option(&self, name: &str) -> Result<Option<bool>> {
        self.option_with(name, |value| match value.to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err("write true or false"),
        })
    }

    /// An option that is a duration, as [`parse_duration`] reads it.
    pub fn duration_option(&self, name: &str) -> Result<Option<Duration>> {
        self.option_with(name, parse_duration)
    }

    fn option_with<T, E: fmt::Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let parsed = self.option(name).map(|value| {
            parse(value.trim()).map_err(|cause| {
                let shown = shown_value(name, value);
                bad_url(format!("bad option {name}={shown}: {cause}"))
            })
        });
        parsed.transpose()
    }

    /// This process's rank, from the `rank` option. A visitor has none.
    pub fn rank(&self) -> Result<Option<u32>> {
        Ok(self.place_in_job()?.0)
    }

    /// The number of ranks, from the `world_size` option. A visitor has none.
    pub fn world_size(&self) -> Result<Option<u32>> {
        Ok(self.place_in_job()?.1)
    }

    fn place_in_job(&self) -> Result<(Option<u32>, Option<u32>)> {
        let number = |name| {
            self.option_with(name, |text| {
                text.parse().map_err(|_| "write a whole number, 0 or more")
            })
        };
        let (rank, world_size) = (number("rank"), number("world_size"));
        if self.visitor {
            return Ok((None, None));
        }
        match (rank?, world_size?) {
            (_, Some(0)) => Err(bad_url("world_size must be at least 1")),
            (Some(rank), Some(size)) if rank >= size => Err(bad_url(format!(
                "rank {rank} is out of range: with world_size {size}, ranks run from 0 to {}",
                size - 1
            ))),
            place => Ok(place),
        }
    }

    /// The `timeout` option, or 300 s.
    #[doc(hidden)]
    pub fn timeout(&self) -> Result<Duration> {
        Ok(self.duration_option("timeout")?.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// The URL as text that opens the same store. It has the password, so it is not for showing.
    #[doc(hidden)]
    pub fn with_secrets(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = self.write(&mut text, Secrets::Shown);
        text
    }

    /// The `prefix` option. The registry applies it, so a backend needs it only to tell jobs apart.
    pub fn prefix(&self) -> Option<&str> {
        (self.options.peek("prefix")).or(self.taken_prefix.as_deref())
    }

    /// Whether the handle is only a visitor. See [`into_visitor`](Self::into_visitor).
    pub fn is_visitor(&self) -> bool {
        self.visitor
    }

    /// Opens the store as an outsider to the job, whatever the options and the environment say. A
    /// visitor reads and writes, but hosts no server and is not counted among the ranks.
    #[must_use]
    pub fn into_visitor(mut self) -> Self {
        self.visitor = true;
        self
    }

    /// Sets an option, or replaces it.
    #[must_use]
    pub fn with_option(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.options.set(name, value.to_string());
        self
    }

    /// Removes an option, if it is set.
    #[doc(hidden)]
    #[must_use]
    pub fn without_option(mut self, name: &str) -> Self {
        self.options.take(name);
        self
    }

    /// Sets the password, or replaces it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self
    }

    /// Removes the user and the password.
    #[doc(hidden)]
    #[must_use]
    pub fn without_credentials(mut self) -> Self {
        (self.username, self.password) = (None, None);
        self
    }

    /// Removes the path.
    #[doc(hidden)]
    #[must_use]
    pub fn without_path(mut self) -> Self {
        self.path.clear();
        self
    }

    /// Sets the `timeout` option. [`Duration::MAX`] means no deadline.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        match Duration::try_from_secs_f64(timeout.as_secs_f64()) {
            Ok(_) => self.with_option("timeout", timeout.as_secs_f64()),
            Err(_) => self.with_option("timeout", "none"),
        }
    }

    /// Replaces what [`authority`](Self::authority) gives.
    #[must_use]
    pub fn with_authority(mut self, authority: impl fmt::Display) -> Self {
        self.authority = authority.to_string();
        self
    }

    /// Adds a prefix, inside any that the URL already has.
    #[must_use]
    pub fn with_prefix(self, prefix: &str) -> Self {
        let nested = match self.options.peek("prefix") {
            Some(outer) => format!("{outer}/{prefix}"),
            None => prefix.to_owned(),
        };
        self.with_option("prefix", nested)
    }

    /// Checks the options that every scheme takes, rejects any that nobody asked for, and describes
    /// the store. Call it after reading your own options and before any I/O, so that a typing
    /// mistake fails at once.
    pub fn finish(&self) -> Result<StoreInfo> {
        let timeout = self.timeout()?;
        self.place_in_job()?;
        (self.options.reject_unread(&self.scheme))
            .map_err(|error| error.with_unknown_option(self.first_unread_option()))?;
        Ok(StoreInfo::new(self.to_string()).with_timeout(timeout))
    }

    /// Gives `None` for an option after a secret, since its name may be that secret's tail.
    fn first_unread_option(&self) -> Option<&str> {
        let &(unread, _) = self.options.unread().first()?;
        let mut earlier = self.options().take_while(|&(name, _)| name != unread);
        (!earlier.any(|(name, _)| is_secret(name))).then_some(unread)
    }

    /// The same URL, with no option asked for yet.
    pub(crate) fn unread(mut self) -> Self {
        self.options.forget_reads();
        self
    }

    /// Removes the prefix, which the registry applies and the backend must not.
    pub(crate) fn take_prefix(&mut self) -> Result<Option<String>> {
        match self.options.take("prefix") {
            Some(prefix) if prefix.is_empty() => Err(bad_url(
                "the option prefix is empty; give it a value or leave it out",
            )),
            prefix => {
                self.taken_prefix.clone_from(&prefix);
                Ok(prefix)
            }
        }
    }

    /// Takes over what the `alias` that resolved to this URL left unread.
    pub(crate) fn standing_for(mut self, alias: &Self) -> Self {
        self.visitor |= alias.visitor;
        for (name, value) in alias.options.unread() {
            self = match name {
                "prefix" if !value.is_empty() => self.with_prefix(value),
                _ => self.with_option(name, value),
            };
        }
        self.unread()
    }

    fn write(&self, f: &mut impl fmt::Write, secrets: Secrets) -> fmt::Result {
        const IN_PATH: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b'&').add(b';').add(b'@');
        const IN_HOST: &AsciiSet = &IN_PATH.add(b'/');
        const IN_USER: &AsciiSet = &IN_HOST.add(b':');
        write!(f, "{}://", self.scheme)?;
        let whole = |text: Option<&str>| escape(text.unwrap_or(""), NON_ALPHANUMERIC);
        match (self.username(), self.password(), secrets) {
            (None, None, _) => {}
            (user, None, Secrets::Shown) => write!(f, "{}@", whole(user))?,
            (user, password, Secrets::Shown) => write!(f, "{}:{}@", whole(user), whole(password))?,
            // Some tools read a lone name as the password, so it may be meant as one.
            (Some(_), None, _) => write!(f, "{HIDDEN}@")?,
            (user, Some(_), _) => write!(f, "{}:{HIDDEN}@", escape(user.unwrap_or(""), IN_USER))?,
        }
        f.write_str(&escape(&self.authority, IN_HOST))?;
        f.write_str(&escape(&self.path, IN_PATH))?;
        self.options.write(f, secrets)
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, Secrets::Hidden)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoreUrl({self})")
    }
}
