// Command hub races `headrace pull hf://` against `hf download`, from a stand-in
// for the Hub that limits the rate of each connection. docs/hub.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/headrace/headrace/internal/hubtest"
)

const target = 2

var (
	hf       = flag.String("hf", "hf", "the Hub's own command, from `pip install huggingface_hub`")
	binary   = flag.String("headrace", "headrace", "the command to race")
	scratch  = flag.String("dir", "/dev/shm", "where to download")
	rounds   = flag.Int("rounds", 3, "timed rounds; the median counts")
	sizeMiB  = flag.Int("size", 256, "the model's size in MiB")
	rateMB   = flag.Int("rate", 10, "the limit of each connection in MB/s")
	shardsIn = flag.String("shards", "4,16", "the number of files of each row")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal("hub: ", err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	fmt.Println("| Model | Headrace | `hf download` | Ratio | Target | Result | `hf download --max-workers 32` | Start of `hf` |\n|---|--:|--:|--:|--:|---|--:|--:|")
	for text := range strings.SplitSeq(*shardsIn, ",") {
		shards, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || min(shards, *rounds, *sizeMiB, *rateMB) < 1 {
			return errors.New("-shards, -rounds, -size and -rate take numbers above 0")
		}
		if err := row(ctx, shards); err != nil {
			return err
		}
	}
	return nil
}

// An entrant downloads model into the directory that is appended to argv.
type entrant struct {
	argv    []string
	model   map[string]string
	seconds []float64
}

func row(ctx context.Context, shards int) error {
	model, noise := map[string]string{"config.json": "{}"}, rand.NewChaCha8([32]byte{})
	for i := range shards {
		content := make([]byte, *sizeMiB<<20/shards)
		_, _ = noise.Read(content) // it cannot fail
		model[fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, shards)] = string(content)
	}
	hub := hubtest.Start(hubtest.Options{Rate: *rateMB * 1e6})
	defer hub.Close()
	hub.Push("main", model)

	entrants := []*entrant{
		{argv: []string{*binary, "pull", "hf://" + hubtest.Repo}, model: model},
		{argv: []string{*hf, "download", hubtest.Repo, "--local-dir"}, model: model},
		{argv: []string{*hf, "download", hubtest.Repo, "--max-workers", "32", "--local-dir"}, model: model},
		{argv: []string{*hf, "download", hubtest.Repo, "--include", "config.json", "--local-dir"}, model: map[string]string{"config.json": "{}"}},
	}
	for range *rounds {
		for _, e := range entrants {
			if err := e.run(ctx, hub.URL); err != nil {
				return fmt.Errorf("%q: %w", e.argv, err)
			}
		}
	}
	ours, theirs, result := entrants[0].median(), entrants[1].median(), "met"
	if theirs/ours < target {
		result = "missed"
	}
	fmt.Printf("| %d MiB in %d files | %.2f s | %.2f s | %.2f | %d | %s | %.2f s | %.2f s |\n",
		*sizeMiB, shards, ours, theirs, theirs/ours, target, result, entrants[2].median(), entrants[3].median())
	return nil
}

func (e *entrant) median() float64 { return slices.Sorted(slices.Values(e.seconds))[len(e.seconds)/2] }

// run starts with empty caches and no token, and compares the copy with the model.
func (e *entrant) run(ctx context.Context, endpoint string) error {
	home, err := os.MkdirTemp(*scratch, "headrace-hub")
	if err != nil {
		return err
	}
	defer os.RemoveAll(home)
	dest := filepath.Join(home, "model")
	cmd := exec.CommandContext(ctx, e.argv[0], append(slices.Clone(e.argv[1:]), dest)...)
	cmd.Env = []string{
		"HOME=" + home, "PATH=" + os.Getenv("PATH"), "HF_ENDPOINT=" + endpoint, "AWS_EC2_METADATA_DISABLED=true",
		"HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_DISABLE_UPDATE_CHECK=1",
	}
	began := time.Now()
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	e.seconds = append(e.seconds, time.Since(began).Seconds())
	for name, want := range e.model {
		if got, err := os.ReadFile(filepath.Join(dest, name)); err != nil {
			return err
		} else if string(got) != want {
			return fmt.Errorf("%s has wrong bytes", name)
		}
	}
	return nil
}
