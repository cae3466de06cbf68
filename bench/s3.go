package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3"
)

// The rows exist where their peers do. The script bench/s3-race sees to that.
func init() {
	if _, err := exec.LookPath("versitygw"); err != nil {
		return
	}
	for _, size := range []struct {
		name, work string
		files      func() []file
		pullTarget float64
	}{
		{"large", "2 GiB in 4 objects", largeTree, 1.5},
		{"small", "5,000 small objects", func() []file { return smallTree()[:5000] }, 2},
	} {
		rows = append(rows,
			row{name: "s3-pull-" + size.name, work: "Pull of " + size.work, prepare: s3Row(size.files, func(s *stores) (field, error) { return s.pull(size.pullTarget) })},
			row{name: "s3-serve-" + size.name, work: "s5cmd from our gateway, " + size.work, prepare: s3Row(size.files, (*stores).serveS5cmd)},
			row{name: "s3-push-" + size.name, work: "Push of " + size.work, prepare: s3Row(size.files, (*stores).push)})
	}
	rows = append(rows,
		row{name: "s3-rdma", work: "128 MiB GET, RDMA in the lab", prepare: s3RDMARow(false), inLab: true},
		row{name: "s3-rdma-crc", work: "The same, checked by CRC32C", prepare: s3RDMARow(true), inLab: true})
}

const (
	s3Bucket    = "bucket"
	s3AccessKey = "race"
)

// stores are our gateway and versitygw, which serve one directory.
type stores struct {
	*tree
	bucket       string // its directory
	ours, theirs string // the endpoints
}

// startGateway gives the stage credentials, and returns the endpoint and the bucket's directory.
func (s *stage) startGateway(secret string, options ...string) (endpoint, bucket string, _ error) {
	s.env = append(s.env, "AWS_ACCESS_KEY_ID="+s3AccessKey, "AWS_SECRET_ACCESS_KEY="+secret, "AWS_SESSION_TOKEN=", "AWS_PROFILE=", "AWS_REGION=us-east-1",
		"AWS_CONFIG_FILE="+os.DevNull, "AWS_SHARED_CREDENTIALS_FILE="+os.DevNull, "AWS_ENDPOINT_URL_S3=", "AWS_EC2_METADATA_DISABLED=true")
	bucket = filepath.Join(s.tmpfs, "store", s3Bucket)
	if err := os.MkdirAll(bucket, 0o755); err != nil {
		return "", "", err
	}
	address, err := s.serve(append([]string{"s3", filepath.Dir(bucket)}, options...)...)
	return "http://" + address, bucket, err
}

func s3Row(files func() []file, race func(*stores) (field, error)) func(*stage) (field, error) {
	return func(stage *stage) (_ field, err error) {
		s := new(stores)
		if s.tree, err = stage.newTree(files, stage.tmpfs); err != nil {
			return field{}, err
		}
		secret := headrace.NewKey()
		if s.ours, s.bucket, err = s.startGateway(secret); err != nil {
			return field{}, err
		}
		port, err := freePort()
		if err != nil {
			return field{}, err
		}
		address := "127.0.0.1:" + strconv.Itoa(port)
		s.theirs = "http://" + address
		user := []string{"ROOT_ACCESS_KEY=" + s3AccessKey, "ROOT_SECRET_KEY=" + secret}
		if _, err := s.listen(port, user, "versitygw", "--quiet", "--keep-alive", "--port", address, "posix", filepath.Dir(s.bucket)); err != nil {
			return field{}, err
		}
		return race(s)
	}
}

func (s *stores) command(args ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := output(ctx, append(slices.Clone(s.env), "AWS_ENDPOINT_URL="+s.ours), append([]string{s.headrace}, args...)...)
		return err
	}
}

// s5cmd has two settings: as it ships, and with fewer workers, which suits few cores.
func (s *stores) s5cmd(name string, target float64, endpoint, from, to string) entrant {
	e := entrant{name: name, target: target}
	for _, workers := range []string{"256", "16"} {
		one := s.copier("", 0, func(ctx context.Context) error {
			_, err := output(ctx, s.env, "s5cmd", "--log", "error", "--endpoint-url", endpoint, "--numworkers", workers, "cp", from, to)
			return err
		})
		e.settings = append(e.settings, setting{workers + " workers", one.settings[0].run})
	}
	return e
}

// stock stores the tree by a push, so that its objects have checksums for a pull to check.
func (s *stores) stock() (url string, _ error) {
	url = "s3://" + s3Bucket + "/tree/"
	err := errors.Join(s.command("push", s.src, url)(s.ctx), os.RemoveAll(s.src))
	s.src = filepath.Join(s.bucket, "tree")
	return url, err
}

func (s *stores) pull(target float64) (field, error) {
	url, err := s.stock()
	return field{
		ours:  s.copier("Headrace", 0, s.command("pull", "--transport", "tcp", url, s.dest)),
		peers: []entrant{s.s5cmd("s5cmd from versitygw", target, s.theirs, url+"*", s.dest+"/")},
		bytes: s.bytes,
	}, err
}

func (s *stores) serveS5cmd() (field, error) {
	url, err := s.stock()
	ours := s.s5cmd("s5cmd from Headrace", 0, s.ours, url+"*", s.dest+"/")
	peer := s.s5cmd("s5cmd from versitygw", 1, s.theirs, url+"*", s.dest+"/")
	ours.settings, peer.settings = ours.settings[:1], peer.settings[:1] // the same client at both
	return field{ours: ours, peers: []entrant{peer}, bytes: s.bytes}, err
}

func (s *stores) push() (field, error) {
	url := "s3://" + s3Bucket + "/dest/"
	s.dest = filepath.Join(s.bucket, "dest")
	return field{
		ours:  s.copier("Headrace", 0, s.command("push", "--transport", "tcp", s.src, url)),
		peers: []entrant{s.s5cmd("s5cmd to versitygw", 2, s.theirs, s.src+"/", url)},
		bytes: s.bytes,
	}, nil
}

// s3RDMARow gets an object that was put with a checksum, or a file that was just there.
func s3RDMARow(checked bool) func(*stage) (field, error) {
	return func(s *stage) (field, error) {
		secret, object := headrace.NewKey(), s3.Location{Bucket: s3Bucket, Key: "object"}
		endpoint, bucket, err := s.startGateway(secret, "--rdma-devices", "rxe1")
		if err != nil {
			return field{}, err
		}
		client, err := s3.New(s.ctx, s3.Config{Transport: headrace.RDMA, RDMADevices: []string{"rxe0"}, AWS: &aws.Config{
			BaseEndpoint: &endpoint, Credentials: credentials.NewStaticCredentialsProvider(s3AccessKey, secret, ""),
		}})
		if err != nil {
			return field{}, err
		}
		engine, err := headrace.New(headrace.Config{Key: secret})
		if err != nil {
			return field{}, err
		}
		s.servers.Go(func() {
			<-s.ctx.Done()
			_ = errors.Join(client.Close(), engine.Close())
		})
		content := make([]byte, 128*mib)
		_, _ = rand.NewChaCha8([32]byte{}).Read(content) // it cannot fail
		region, err := engine.Alloc(int64(len(content)))
		if err == nil && checked {
			_, err = client.Upload(s.ctx, object, bytes.NewReader(content), region.Size(), s3.UploadOptions{})
		} else if err == nil {
			err = os.WriteFile(filepath.Join(bucket, object.Key), content, 0o644)
		}
		get := func(ctx context.Context) (float64, error) {
			clear(region.Bytes())
			began := time.Now()
			_, err := client.Get(ctx, object, region, s3.GetOptions{})
			rate := float64(len(content)) / time.Since(began).Seconds()
			if err == nil && !bytes.Equal(region.Bytes(), content) {
				err = errors.New("the bytes differ")
			}
			return rate, err
		}
		return field{
			ours:  entrant{name: "Headrace", settings: []setting{{run: get}}},
			peers: []entrant{{name: "ib_write_bw", target: 0.8, settings: []setting{s.ibWrite(1, 4), s.ibWrite(4, 1)}}},
		}, err
	}
}

// ibWrite is ib_write_bw making 1 MiB writes across the lab's first rail.
func (s *stage) ibWrite(queuePairs, depth int) setting {
	const writes = 128
	argv := func(device string) []string {
		return strings.Fields(fmt.Sprintf("ib_write_bw -d %s -x 1 -F -s %d -n %d -q %d -t %d --report_gbits --output bandwidth", device, mib, writes/queuePairs, queuePairs, depth))
	}
	return setting{fmt.Sprintf("%d QP × depth %d", queuePairs, depth), func(ctx context.Context) (float64, error) {
		out, err := s.pair(ctx, nil, argv("rxe0"), argv("rxe1"))
		if err != nil {
			return 0, err
		}
		out = strings.TrimSpace(out) // the figure is the last line
		gigabits, err := strconv.ParseFloat(out[strings.LastIndexByte(out, '\n')+1:], 64)
		return gigabits * 1e9 / 8, err
	}}
}
