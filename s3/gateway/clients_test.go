package gateway

import (
	"context"
	"encoding/pem"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// An outsider runs other people's clients, with no settings but the endpoint and the credentials.
type outsider struct {
	*fixture
	tools, home string
}

func newOutsider(t *testing.T, start func(*testing.T) *fixture) outsider {
	t.Helper()
	tools := os.Getenv("HEADRACE_TEST_S3_TOOLS")
	if tools == "" {
		t.Skip("scripts/test-s3 runs this test")
	}
	t.Parallel()
	return outsider{start(t), tools, t.TempDir()}
}

func plain(t *testing.T) *fixture { return start(t) }

func (o outsider) try(program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(o.t.Context(), 5*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, filepath.Join(o.tools, program), args...)
	cmd.Dir, cmd.Env = o.home, []string{
		"HOME=" + o.home, "PATH=" + o.tools, "LC_ALL=C.UTF-8", "AWS_EC2_METADATA_DISABLED=true",
		"AWS_ACCESS_KEY_ID=" + testAccessKey, "AWS_SECRET_ACCESS_KEY=" + testSecret, "AWS_ENDPOINT_URL=" + o.URL(), "S3_ENDPOINT_URL=" + o.URL(),
		"RCLONE_CONFIG_GW_TYPE=s3", "RCLONE_CONFIG_GW_PROVIDER=Other", "RCLONE_CONFIG_GW_ENDPOINT=" + o.URL(),
		"RCLONE_CONFIG_GW_ACCESS_KEY_ID=" + testAccessKey, "RCLONE_CONFIG_GW_SECRET_ACCESS_KEY=" + testSecret,
	}
	if certificate := o.config.Certificate; certificate != nil {
		check(o.t, os.WriteFile(filepath.Join(o.home, "ca.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Certificate[0]}), 0o644))
		cmd.Env = append(cmd.Env, "AWS_CA_BUNDLE=ca.pem")
	}
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func (o outsider) run(line string) string {
	o.t.Helper()
	words := strings.Fields(line)
	output, err := o.try(words[0], words[1:]...)
	if err != nil {
		o.t.Fatalf("%s: %v\n%s", line, err, output)
	}
	return output
}

func (o outsider) fails(line, want string) {
	o.t.Helper()
	words := strings.Fields(line)
	if output, err := o.try(words[0], words[1:]...); err == nil || !strings.Contains(output, want) {
		o.t.Errorf("%s: %v, want a failure with %s\n%s", line, err, want, output)
	}
}

// tree makes the directory "up", with odd names and a file that the client sends in parts.
func (o outsider) tree(large int) map[string]string {
	files := map[string]string{"large": strings.Repeat(noise(1, 1<<20+1), large>>20), "empty": ""}
	for _, key := range oddKeys {
		if !strings.HasSuffix(key, "/") && len(key) < 200 && !strings.Contains(key, "\n") {
			files[key] = key
		}
	}
	for name, data := range files {
		path := filepath.Join(o.home, "up", name)
		check(o.t, os.MkdirAll(filepath.Dir(path), 0o755))
		check(o.t, os.WriteFile(path, []byte(data), 0o644))
	}
	return files
}

func (o outsider) has(dir string, want map[string]string) {
	o.t.Helper()
	got := map[string]string{}
	check(o.t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var data []byte
			data, err = os.ReadFile(filepath.Join(dir, name))
			got[name] = string(data)
		}
		return err
	}))
	if !maps.Equal(got, want) {
		o.t.Errorf("%s differs: it has %q, want %q", dir, slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	}
}

// cameBack checks a tree that went to made/a, from there to made/b, and from there to "down".
func (o outsider) cameBack(files map[string]string) {
	o.t.Helper()
	o.has(filepath.Join(o.dir, "made/a"), files)
	o.has(filepath.Join(o.home, "down"), files)
	o.send("HEAD /made/a/large?partNumber=2", "").is("206")
}

func TestOutsideAWSCLI(t *testing.T) {
	o := newOutsider(t, plain)
	files := o.tree(9 << 20)
	o.run("aws s3 mb s3://made")
	o.run("aws s3 sync up s3://made/a")
	o.run("aws s3 cp --recursive s3://made/a s3://made/b")
	o.run("aws s3 sync s3://made/b down")
	o.cameBack(files)
	o.do(o.request("GET "+strings.TrimPrefix(strings.TrimSpace(o.run("aws s3 presign s3://made/a/...")), o.URL()), "")).is("200").holds("...")
	o.fails("aws s3 rb s3://made", "BucketNotEmpty")
	o.run("aws s3 rb --force s3://made")
	o.send("HEAD /made", "").is("404")
}

func TestOutsideS5cmd(t *testing.T) {
	o := newOutsider(t, plain)
	files := o.tree(51 << 20)
	o.run("s5cmd mb s3://made")
	o.run("s5cmd cp up/ s3://made/a/")
	o.run("s5cmd cp s3://made/a/* s3://made/b/")
	o.run("s5cmd sync s3://made/b/* down/")
	o.cameBack(files)
	o.fails("s5cmd cp s3://made/none .", "NoSuchKey")
	o.fails("s5cmd ls s3://none", "404")
	o.run("s5cmd rm s3://made/*")
	o.run("s5cmd rb s3://made")
}

func TestOutsideRclone(t *testing.T) {
	o := newOutsider(t, plain)
	files := o.tree(256 << 20) // it uploads in parts from 200 MiB, and downloads in ranges from 256
	o.run("rclone copy up gw:made/a")
	o.run("rclone sync gw:made/a gw:made/b")
	o.run("rclone copy gw:made/b down")
	o.cameBack(files)
	if output := o.run("rclone check up gw:made/a"); !strings.Contains(output, " 0 differences") || strings.Contains(output, "could not be checked") {
		t.Errorf("rclone could not compare every MD5:\n%s", output)
	}
	o.run("rclone touch gw:made/a/empty")
	o.write("there", "data")
	o.run("rclone copy gw:bucket found")
	o.has(filepath.Join(o.home, "found"), map[string]string{"there": "data"})
	o.fails("rclone ls gw:none", "directory not found")
	o.run("rclone purge gw:made")
	o.send("HEAD /made", "").is("404")
}

// boto3 streams, with checksums in trailers, only over TLS.
func TestOutsideBoto3(t *testing.T) {
	script, err := filepath.Abs("testdata/boto3_client.py")
	check(t, err)
	for name, start := range map[string]func(*testing.T) *fixture{"HTTP": plain, "HTTPS": func(t *testing.T) *fixture { return withTLS(t, headrace.EncryptAuto) }} {
		t.Run(name, func(t *testing.T) {
			if output, err := newOutsider(t, start).try("python", append([]string{script, "bell\a"}, oddKeys...)...); err != nil {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}
