package main

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/md5"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/credentials"
	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
)

// gatewayShell has credentials, and the directory "root" with one bucket.
func gatewayShell(t *testing.T) shell {
	sh := newShell(t).with("AWS_ACCESS_KEY_ID=tester", "AWS_SECRET_ACCESS_KEY=secret\n")
	check(t, os.MkdirAll(sh.path("root/bucket"), 0o755))
	return sh
}

func (p *process) gatewayClient(trust *tls.Config) *awss3.Client {
	p.t.Helper()
	transport := &http.Transport{TLSClientConfig: trust}
	p.t.Cleanup(transport.CloseIdleConnections)
	return awss3.New(awss3.Options{
		BaseEndpoint: aws.String(p.await(p.stdout, `^AWS_ENDPOINT_URL=(\S+)\n`)), UsePathStyle: true, Region: "us-east-1",
		Credentials: credentials.NewStaticCredentialsProvider("tester", "secret", ""), HTTPClient: &http.Client{Transport: transport}, Retryer: aws.NopRetryer{},
	})
}

func TestGatewayWrongCalls(t *testing.T) {
	t.Parallel()
	sh := gatewayShell(t)
	sh.fails(2, `one DIR`, "s3")
	sh.fails(2, `certificate.*--encrypt never`, "s3", "root", "--listen=:0")
	sh.fails(2, `certificate.*--tls-cert`, "s3", "root", "--listen=0", "--encrypt=always")
	sh.fails(1, `--tls-cert.*none.pem`, "s3", "root", "--listen=0", "--tls-cert=none.pem")
	sh.fails(1, `none: no such file`, "s3", "none", "--listen=0")
	sh.with("AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=").fails(1, `never anonymous.*AWS_SECRET_ACCESS_KEY`, "s3", "root", "--listen=0")
	parses(t, parseGatewayListen, map[string]string{"80": "127.0.0.1:80", ":80": ":80", "host": "host:9000", "::1": "[::1]:9000", "host:7400": "host:7400"},
		"", "-1", "http://host")
}

func TestGatewayWithTLSAndAProfile(t *testing.T) {
	t.Parallel()
	sh := gatewayShell(t).with("AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SHARED_CREDENTIALS_FILE=credentials", "AWS_PROFILE=mine")
	check(t, os.WriteFile(sh.path("credentials"), []byte("[mine]\r\naws_access_key_id = tester\r\naws_secret_access_key = secret\r\n"), 0o600))
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, errCertificate := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, errPrivate := x509.MarshalPKCS8PrivateKey(key)
	public := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	check(t, errors.Join(errCertificate, errPrivate, os.WriteFile(sh.path("cert.pem"), public, 0o644),
		os.WriteFile(sh.path("key.pem"), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600)))
	trust := &tls.Config{RootCAs: x509.NewCertPool()}
	trust.RootCAs.AppendCertsFromPEM(public)

	p := sh.start("s3", "root", "--listen=0", "--encrypt=always", "--tls-cert=cert.pem", "--tls-key=key.pem", "--log-level=debug")
	_, err = p.gatewayClient(trust).HeadBucket(t.Context(), &awss3.HeadBucketInput{Bucket: aws.String("bucket")})
	check(t, err)
	p.signal(syscall.SIGTERM).exits(0)
	match(t, p.stdout, `^AWS_ENDPOINT_URL=https://127\.0\.0\.1:\d+\n$`)
	match(t, p.stderr, `(?s)HTTP only: .*always encrypts.*access key tester.*operation=HeadBucket`)
}

// Each version of an object is one byte, repeated, so that a mix or a part shows.
func TestGatewayKilledLeavesWholeObjects(t *testing.T) {
	t.Parallel()
	sh, bucket := gatewayShell(t), aws.String("bucket")
	p := sh.start("s3", "root", "--listen=0")
	client := p.gatewayClient(nil)

	stalled, feed := io.Pipe()
	var writers sync.WaitGroup
	defer writers.Wait()
	defer feed.Close()
	writers.Go(func() {
		defer stalled.Close()
		_, _ = client.PutObject(t.Context(), &awss3.PutObjectInput{Bucket: bucket, Key: aws.String("half"), Body: io.NopCloser(stalled), ContentLength: aws.Int64(2 << 20)},
			awss3.WithAPIOptions(v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware),
			func(o *awss3.Options) { o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired })
	})
	_, err := feed.Write(make([]byte, 1<<20))
	check(t, err)
	drafts := sh.path("root/bucket/.headrace/s3/drafts/*")
	until(t, "half an object to be written", func() bool {
		found, _ := filepath.Glob(drafts)
		return len(found) == 1
	})

	var acknowledged [6]atomic.Int32
	size := func(i int) int { return 1 << (4 * i) }
	for i := range acknowledged {
		writers.Go(func() {
			for version := int32(1); version < 256; version++ {
				body := bytes.NewReader(bytes.Repeat([]byte{byte(version)}, size(i)))
				if _, err := client.PutObject(t.Context(), &awss3.PutObjectInput{Bucket: bucket, Key: aws.String(fmt.Sprint("a/", i)), Body: body}); err != nil {
					return
				}
				acknowledged[i].Store(version)
			}
		})
	}
	until(t, "every object to be replaced", func() bool {
		for i := range acknowledged {
			if acknowledged[i].Load() < 2 {
				return false
			}
		}
		return true
	})
	<-p.signal(syscall.SIGKILL).ended
	feed.Close()
	writers.Wait()

	p = sh.start("s3", "root", "--listen=0")
	listed, err := p.gatewayClient(nil).ListObjectsV2(t.Context(), &awss3.ListObjectsV2Input{Bucket: bucket})
	check(t, err)
	sh.holds("root/bucket", "a/0", "a/1", "a/2", "a/3", "a/4", "a/5")
	if left, _ := filepath.Glob(drafts); left != nil || len(listed.Contents) != len(acknowledged) {
		t.Fatalf("%d objects are listed, and %q are left", len(listed.Contents), left)
	}
	for i, object := range listed.Contents {
		data, err := os.ReadFile(sh.path("root/bucket/" + *object.Key))
		check(t, err)
		if len(data) != size(i) || bytes.Count(data, data[:1]) != len(data) || int32(data[0]) < acknowledged[i].Load() ||
			strings.Trim(*object.ETag, `"`) != fmt.Sprintf("%x", md5.Sum(data)) {
			t.Errorf("%s has %d bytes, %.8x, and the ETag %s, after version %d", *object.Key, len(data), data, *object.ETag, acknowledged[i].Load())
		}
	}
	p.signal(os.Interrupt).exits(0)
}
