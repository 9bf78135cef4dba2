//! A bucket in an S3-compatible store.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};
use ortet_overlaybd::to_usize;
use reqwest::Url;
use tokio::runtime::{Handle, Runtime};

use super::{Bucket, If, Listed, check_size};
use crate::{AddressingStyle, Error, OssConfig, Result, Version};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// No request but a part's upload moves more than a few MiB.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const PART_TIMEOUT: Duration = Duration::from_secs(300);
const PART_RETRIES: usize = 8;
const MIN_PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

pub(super) struct S3 {
    store: AmazonS3,
    /// Retries by itself, so that one failed part does not restart a large upload.
    uploads: AmazonS3,
    prefix: Path,
    place: String,
    handle: Handle,
    runtime: Option<Runtime>,
}

impl S3 {
    pub fn new(config: &OssConfig) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| Error::Config(format!("backend.oss: {why}"));
        // Without these the library would go looking for a cloud's metadata service.
        let (Some(key), Some(secret)) = (&config.access_key_id, &config.access_key_secret) else {
            return Err(refuse(
                &"set access_key_id and access_key_secret, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ));
        };
        let in_host = config.addressing_style == AddressingStyle::Virtual;
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&config.bucket)
            .with_region(config.region.as_deref().unwrap_or("us-east-1"))
            .with_virtual_hosted_style_request(in_host)
            .with_disable_bulk_delete(true)
            .with_access_key_id(key)
            .with_secret_access_key(secret);
        if let Some(token) = &config.security_token {
            builder = builder.with_token(token);
        }
        let mut plain = false;
        if let Some(endpoint) = &config.endpoint {
            let url = endpoint_url(endpoint, in_host.then_some(config.bucket.as_str()));
            let url = url
                .ok_or_else(|| refuse(&"the endpoint is not of the form http[s]://host[:port]"))?;
            plain = url.scheme() == "http";
            builder = builder.with_endpoint(url.as_str().trim_end_matches('/'));
        }

        // It fails only if the process has a provider already.
        #[expect(deprecated, reason = "ring builds quickly, and without cmake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = |timeout, max_retries| {
            let options = ClientOptions::new()
                .with_allow_http(plain)
                .with_no_system_certificates(plain)
                .with_connect_timeout(CONNECT_TIMEOUT)
                .with_timeout(timeout);
            let retry = RetryConfig { max_retries, ..RetryConfig::default() };
            builder
                .clone()
                .with_client_options(options)
                .with_retry(retry)
                .build()
                .map_err(|e| refuse(&e))
        };
        let (store, uploads) = (client(REQUEST_TIMEOUT, 0)?, client(PART_TIMEOUT, PART_RETRIES)?);
        let prefix = Path::parse(&config.prefix).map_err(|error| refuse(&error))?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).thread_name("s3").enable_all().build();
        let runtime = runtime.map_err(|error| refuse(&error))?;
        let (place, handle) = (format!("{config:?}"), runtime.handle().clone());
        Ok(Self { store, uploads, prefix, place, handle, runtime: Some(runtime) })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    fn run<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        self.handle.block_on(request).map_err(convert)
    }

    fn run_optional<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> io::Result<Option<T>> {
        match self.run(request) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

/// The endpoint, with `bucket` put in front of its host.
fn endpoint_url(endpoint: &str, bucket: Option<&str>) -> Option<Url> {
    let scheme = if endpoint.contains("://") { "" } else { "https://" };
    let mut url = Url::parse(&format!("{scheme}{endpoint}")).ok()?;
    if let Some(bucket) = bucket {
        url.set_host(Some(&format!("{bucket}.{}", url.host_str()?))).ok()?;
    }
    (matches!(url.scheme(), "http" | "https") && url.username().is_empty()).then_some(url)
}

fn convert(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let kind = match &error {
        NotFound { .. } => ErrorKind::NotFound,
        PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
        AlreadyExists { .. } | Precondition { .. } => ErrorKind::AlreadyExists,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error.to_string())
}

/// Stores differ in whether a listing quotes its tags.
fn version(tag: Option<String>) -> io::Result<Version> {
    let tag =
        tag.ok_or_else(|| io::Error::new(ErrorKind::Unsupported, "the store gives no ETag"))?;
    Ok(Version(tag.trim_matches('"').into()))
}

impl Bucket for S3 {
    fn place(&self) -> String {
        self.place.clone()
    }

    fn get(&self, key: &str) -> io::Result<Option<(Bytes, Version)>> {
        let Some(reply) = self.run_optional(self.store.get(&self.path(key)))? else {
            return Ok(None);
        };
        check_size(key, reply.meta.size)?;
        let version = version(reply.meta.e_tag.clone())?;
        Ok(Some((self.run(reply.bytes())?, version)))
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.run(self.store.get_range(&self.path(key), range))
    }

    fn size(&self, key: &str) -> io::Result<Option<u64>> {
        Ok(self.run_optional(self.store.head(&self.path(key)))?.map(|object| object.size))
    }

    fn put(&self, key: &str, content: Bytes, condition: If) -> io::Result<Option<Version>> {
        let mode = match condition {
            If::Always => PutMode::Overwrite,
            If::Absent => PutMode::Create,
            If::Unchanged(Version(tag)) => {
                PutMode::Update(UpdateVersion { e_tag: Some(format!("\"{tag}\"")), version: None })
            }
        };
        match self.run(self.store.put_opts(&self.path(key), content.into(), mode.into())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(None),
            reply => version(reply?.e_tag).map(Some),
        }
    }

    fn upload(&self, key: &str, file: &File) -> io::Result<()> {
        let (path, len) = (self.path(key), file.metadata()?.len());
        let part_len = len.div_ceil(MAX_PARTS).max(MIN_PART_BYTES);
        let part = |offset: u64| {
            let mut bytes = vec![0; to_usize(part_len.min(len - offset))];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes.into())
        };
        if len <= part_len {
            return self.run(self.uploads.put(&path, part(0)?)).map(drop);
        }
        let mut upload = self.run(self.uploads.put_multipart(&path))?;
        let parts = stream::iter((0..len).step_by(to_usize(part_len))).map(|offset| {
            let sending = part(offset).map(|bytes| upload.put_part(bytes));
            async { sending?.await.map_err(convert) }
        });
        let sent = self.handle.block_on(parts.buffer_unordered(PARTS_AT_ONCE).try_collect());
        let done = sent.and_then(|()| self.run(upload.complete()));
        done.map(drop).inspect_err(|_| drop(self.run(upload.abort())))
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        self.run_optional(self.store.delete(&self.path(key))).map(drop)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let objects: Vec<_> = self.run(self.store.list(Some(&self.path(folder))).try_collect())?;
        let listed = objects.into_iter().map(|object| {
            let name = object.location.filename().unwrap_or_default().to_owned();
            Ok(Listed { name, size: object.size, version: version(object.e_tag)? })
        });
        listed.collect()
    }

    /// Unfinished uploads are for the bucket's lifecycle rule to remove.
    fn tidy(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        // The usual drop waits, which is not allowed on an async thread.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_gets_a_scheme_and_for_virtual_addressing_its_bucket() {
        let url = |endpoint, bucket| endpoint_url(endpoint, bucket).map(String::from);
        assert_eq!(url("store.test", None).unwrap(), "https://store.test/");
        assert_eq!(url("http://store.test:9", Some("b")).unwrap(), "http://b.store.test:9/");
        assert_eq!(url("ftp://store.test", None), None);
    }
}
