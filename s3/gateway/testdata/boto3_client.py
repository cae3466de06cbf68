"""Uses the gateway at AWS_ENDPOINT_URL through boto3's defaults. The arguments are keys to try."""

import hashlib
import io
import os
import random
import ssl
import sys
import urllib.request
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import ClientError

s3 = boto3.client("s3")
BUCKET = "made"


def refused(code: str, call: Callable[..., Any], **arguments: Any) -> None:
    got = "success"
    try:
        call(**{"Bucket": BUCKET, **arguments})
    except ClientError as error:
        got = error.response["Error"]["Code"]
    assert got == code, (got, code)


def read(key: str, **arguments: Any) -> bytes:
    return bytes(s3.get_object(Bucket=BUCKET, Key=key, **arguments)["Body"].read())


def fetch(operation: str, key: str, data: bytes | None = None, **more: Any) -> bytes:
    url = s3.generate_presigned_url(operation, {"Bucket": BUCKET, "Key": key, **more})
    headers = {"Content-Type": more.get("ContentType", "")} if data else {}
    request = urllib.request.Request(url, data, headers, method="PUT" if data else "GET")
    trust = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
    with urllib.request.urlopen(request, context=trust, timeout=120) as response:
        return bytes(response.read())


def odd_keys(keys: list[str]) -> None:
    for key in keys:
        data = key.encode()
        put = s3.put_object(Bucket=BUCKET, Key=key, Body=data, Metadata={"Name": "a  b"})
        assert put["ETag"] == f'"{hashlib.md5(data).hexdigest()}"'
        assert read(key) == fetch("get_object", key) == data
        s3.copy_object(Bucket=BUCKET, Key="copy", CopySource={"Bucket": BUCKET, "Key": key})
        assert s3.head_object(Bucket=BUCKET, Key="copy")["Metadata"] == {"name": "a  b"}
    s3.delete_object(Bucket=BUCKET, Key="copy")
    for operation, field in [
        ("list_objects", "Contents"),
        ("list_objects_v2", "Contents"),
        ("list_object_versions", "Versions"),
    ]:
        pages = s3.get_paginator(operation).paginate(Bucket=BUCKET, PaginationConfig={"PageSize": 3})
        assert [entry["Key"] for page in pages for entry in page[field]] == sorted(keys, key=str.encode)
    for key in keys:
        s3.delete_object(Bucket=BUCKET, Key=key)


def transfers() -> None:
    data = random.Random(1).randbytes(17 << 20)
    s3.upload_fileobj(io.BytesIO(data), BUCKET, "large")
    s3.copy({"Bucket": BUCKET, "Key": "large"}, BUCKET, "copy")
    back = io.BytesIO()
    s3.download_fileobj(BUCKET, "copy", back)
    assert back.getvalue() == read("large") == data
    head = s3.head_object(Bucket=BUCKET, Key="large", ChecksumMode="ENABLED")
    assert (head["ETag"][-3:], head["ChecksumCRC32"][-2:]) == ('-3"', "-3"), head
    assert read("large", Range="bytes=-5") == data[-5:]

    s3.put_object(Bucket=BUCKET, Key="empty", Body=b"")
    assert read("empty") == b""
    fetch("put_object", "presigned", b"data", ContentType="a/b", Metadata={"from": "a url"})
    head = s3.head_object(Bucket=BUCKET, Key="presigned")
    assert (head["ContentType"], head["Metadata"]) == ("a/b", {"from": "a url"}), head
    assert fetch("get_object", "presigned", ResponseContentDisposition='inline; filename="a&b"') == b"data"


def wrong_requests() -> None:
    refused("NoSuchBucket", s3.put_object, Bucket="none", Key="key", Body=bytes(1 << 20))
    refused("NoSuchKey", s3.get_object, Key="none")
    refused("404", s3.head_object, Key="none")
    refused("InvalidArgument", s3.put_object, Key="../key", Body=b"data")
    refused("InvalidRequest", s3.put_object, Key="empty/below", Body=b"data")
    refused("InvalidRange", s3.get_object, Key="empty", Range="bytes=1-")
    refused("PreconditionFailed", s3.put_object, Key="empty", Body=b"data", IfNoneMatch="*")
    refused("NoSuchUpload", s3.upload_part, Key="key", UploadId="none", PartNumber=1, Body=b"data")
    refused("NotImplemented", s3.put_object, Key="empty", Body=b"data", ServerSideEncryption="AES256")
    refused("NotImplemented", s3.put_bucket_versioning, VersioningConfiguration={"Status": "Enabled"})
    refused("BucketNotEmpty", s3.delete_bucket)
    assert read("empty") == b""


s3.create_bucket(Bucket=BUCKET)
odd_keys(sys.argv[1:])
transfers()
wrong_requests()
bucket = boto3.resource("s3").Bucket(BUCKET)
bucket.object_versions.delete()
bucket.delete()
assert [entry["Name"] for entry in s3.list_buckets()["Buckets"]] == ["bucket"]
