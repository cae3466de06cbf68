package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

type file struct {
	name string
	size int64
}

func largeTree() []file {
	files := make([]file, 4)
	for i := range files {
		files[i] = file{fmt.Sprintf("shard-%d", i), 512 * mib}
	}
	return files
}

func smallTree() []file {
	sizes := rand.New(rand.NewPCG(1, 1))
	files := make([]file, 20_000)
	for i := range files {
		files[i] = file{fmt.Sprintf("%03d/%05d", i/100, i), 200 + sizes.Int64N(15_800)}
	}
	return files
}

// A tree is random files on tmpfs, and the place to which entrants copy them.
type tree struct {
	*stage
	files     []file
	bytes     int64
	src, dest string
}

func (s *stage) newTree(files func() []file, destParent string) (*tree, error) {
	t := &tree{stage: s, files: files(), src: filepath.Join(s.tmpfs, "src"), dest: filepath.Join(destParent, "dest")}
	random := rand.NewChaCha8([32]byte{})
	for _, f := range t.files {
		path := filepath.Join(t.src, f.name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return nil, err
		}
		out, err := os.Create(path)
		if err != nil {
			return nil, err
		}
		_, err = io.CopyN(out, random, f.size)
		if err := errors.Join(err, out.Close()); err != nil {
			return nil, err
		}
		t.bytes += f.size
	}
	return t, nil
}

// timed makes a trial of work that starts with no destination and nothing left
// to write back.
func (t *tree) timed(work func(context.Context) error) trial {
	return func(ctx context.Context) (float64, error) {
		if err := os.RemoveAll(t.dest); err != nil {
			return 0, err
		}
		syscall.Sync()
		began := time.Now()
		err := work(ctx)
		return float64(t.bytes) / time.Since(began).Seconds(), err
	}
}

// copier makes an entrant of work that copies the tree. Every copy is compared
// with the source, after the clock has stopped.
func (t *tree) copier(name string, target float64, work func(context.Context) error) entrant {
	return entrant{name: name, target: target, settings: []setting{{run: func(ctx context.Context) (float64, error) {
		rate, err := t.timed(work)(ctx)
		if err != nil {
			return 0, err
		}
		return rate, t.verify()
	}}}}
}

func (t *tree) verify() error {
	want, got := make([]byte, 256*kib), make([]byte, 256*kib)
	for _, f := range t.files {
		if err := compare(filepath.Join(t.src, f.name), filepath.Join(t.dest, f.name), want, got); err != nil {
			return err
		}
	}
	return nil
}

// compare reads two files through two buffers of one size.
func compare(original, copied string, want, got []byte) error {
	a, err := os.Open(original)
	if err != nil {
		return err
	}
	defer a.Close()
	b, err := os.Open(copied)
	if err != nil {
		return err
	}
	defer b.Close()
	for offset := int64(0); ; offset += int64(len(want)) {
		n, errA := a.ReadAt(want, offset)
		m, errB := b.ReadAt(got, offset)
		switch {
		case !bytes.Equal(want[:n], got[:m]):
			return fmt.Errorf("%s differs from %s", copied, original)
		case errors.Is(errA, io.EOF) && errors.Is(errB, io.EOF):
			return nil
		case errA != nil || errB != nil:
			return errors.Join(errA, errB)
		}
	}
}
