package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
)

// field serves the tree with Headrace. Each server is pulled from once before
// the rounds, which also waits for Headrace's to finish hashing.
func (t *tree) field(limit entrant, peers ...entrant) (field, error) {
	address, err := t.serve("serve", t.src)
	if err != nil {
		return field{}, err
	}
	ours := t.copier("Headrace", 0, func(ctx context.Context) error {
		_, err := output(ctx, t.env, t.headrace, "pull", "--transport", "tcp", address, t.dest)
		return err
	})
	for _, e := range append(slices.Clone(peers), ours) {
		if _, err := e.settings[0].run(t.ctx); err != nil {
			return field{}, err
		}
	}
	return field{ours: ours, peers: peers, limits: []entrant{limit}, bytes: t.bytes}, nil
}

// together runs commands at the same time.
func together(ctx context.Context, commands [][]string) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, argv := range commands {
		group.Go(func() error {
			_, err := output(ctx, nil, argv...)
			return err
		})
	}
	return group.Wait()
}

const nginxConfig = `%[1]s
daemon off;
pid nginx.pid;
worker_processes %[2]d;
events {}
http {
	access_log off;
	sendfile on;
	tcp_nopush on;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	server { listen 127.0.0.1:%[3]d reuseport; root %[4]q; }
}
`

// curl fetches all the files from nginx at once.
func (t *tree) curl(target float64) (entrant, error) {
	port, err := freePort()
	if err != nil {
		return entrant{}, err
	}
	config := filepath.Join(t.tmpfs, "nginx.conf")
	text := fmt.Appendf(nil, nginxConfig, ifRoot("user root;"), max(len(t.files), runtime.GOMAXPROCS(0)), port, t.src)
	if err := os.WriteFile(config, text, 0o600); err != nil {
		return entrant{}, err
	}
	_, err = t.listen(port, nil, "nginx", "-e", "stderr", "-p", t.tmpfs, "-c", config)

	var commands [][]string
	for _, f := range t.files {
		commands = append(commands, []string{
			"curl", "--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", "--create-dirs",
			"--output", filepath.Join(t.dest, f.name), fmt.Sprintf("http://127.0.0.1:%d/%s", port, f.name),
		})
	}
	name := fmt.Sprintf("%d curls from nginx", len(commands))
	return t.copier(name, target, func(ctx context.Context) error { return together(ctx, commands) }), err
}

// rsync copies whole files from its daemon, which spares it ssh and the delta search.
func (t *tree) rsync(target float64, thenSync bool) (entrant, error) {
	port, err := freePort()
	if err != nil {
		return entrant{}, err
	}
	config := filepath.Join(t.tmpfs, "rsyncd.conf")
	text := fmt.Appendf(nil, "%s\nuse chroot = no\nreverse lookup = no\nlog file = /dev/null\n[tree]\npath = %s\n",
		ifRoot("uid = 0\ngid = 0"), t.src)
	if err := os.WriteFile(config, text, 0o600); err != nil {
		return entrant{}, err
	}
	_, err = t.listen(port, nil, "rsync", "--daemon", "--no-detach", "--config", config, "--address", "127.0.0.1", "--port", fmt.Sprint(port))

	name := "rsync"
	if thenSync {
		name = "rsync, then sync"
	}
	return t.copier(name, target, func(ctx context.Context) error {
		_, err := output(ctx, nil, "rsync", "-a", "-W", fmt.Sprintf("rsync://127.0.0.1:%d/tree/", port), t.dest)
		if err == nil && thenSync {
			_, err = output(ctx, nil, "sync")
		}
		return err
	}), err
}

// ifRoot returns a line of configuration that keeps a server started by root
// from turning into a user who cannot read the tree.
func ifRoot(line string) string {
	if os.Getuid() != 0 {
		return ""
	}
	return line
}

// cp shares the top of the tree between one cp for each core.
func (t *tree) cp() entrant {
	return t.copier("parallel cp", 0, func(ctx context.Context) error {
		entries, err := os.ReadDir(t.src)
		if err != nil {
			return err
		}
		if err := os.Mkdir(t.dest, 0o755); err != nil {
			return err
		}
		commands := make([][]string, min(len(entries), runtime.GOMAXPROCS(0)))
		for i := range commands {
			commands[i] = []string{"cp", "-r", "--preserve=mode,timestamps", "-t", t.dest}
		}
		for i, entry := range entries {
			commands[i%len(commands)] = append(commands[i%len(commands)], filepath.Join(t.src, entry.Name()))
		}
		return together(ctx, commands)
	})
}

// rawWrite writes as many bytes as the tree has to one file, and syncs it.
func (t *tree) rawWrite() entrant {
	block := make([]byte, mib)
	_, _ = rand.NewChaCha8([32]byte{}).Read(block) // it cannot fail
	return entrant{name: "one file, write and fsync", settings: []setting{{run: t.timed(func(context.Context) error {
		f, err := os.Create(t.dest)
		if err != nil {
			return err
		}
		defer f.Close()
		for left := t.bytes; left > 0; left -= mib {
			if _, err := f.Write(block[:min(left, mib)]); err != nil {
				return err
			}
		}
		return f.Sync()
	})}}}
}
