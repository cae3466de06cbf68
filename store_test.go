package headrace_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/testhost"
)

// A kind is a way to make a region.
type kind string

const (
	allocated kind = "allocated"
	own       kind = "own"
	oneFile   kind = "file"
	fileSet   kind = "files"

	allocatedGPU kind = "allocated GPU"
	carvedGPU    kind = "carved GPU" // from a larger block, as by torch
	pooledGPU    kind = "pooled GPU" // which has no IPC handle
)

var gpuKinds = []kind{allocatedGPU, carvedGPU, pooledGPU}

func (k kind) isGPU() bool { return slices.Contains(gpuKinds, k) }

var kinds = []kind{allocated, own, oneFile, fileSet}

// A store is a region whose bytes a test can reach behind the engine's back.
type store struct {
	*headrace.Region
	memory []byte
	gpu    uintptr
	// letGo frees GPU memory once the engine has released it too.
	letGo  func()
	files  []*os.File
	starts []int64 // of each file, and then the end
}

func newStore(engine *headrace.Engine, k kind, size int64, dir string) (s *store, err error) {
	s = new(store)
	switch k {
	case allocated:
		if s.Region, err = engine.Alloc(size); err == nil {
			s.memory = s.Bytes()
		}
	case own:
		s.memory = make([]byte, size)
		s.Region, err = engine.Register(s.memory)
	case allocatedGPU:
		if s.Region, err = engine.AllocGPU(0, size); err == nil {
			s.gpu = s.GPUPointer()
		}
	case carvedGPU, pooledGPU:
		const margin = 4096 + 17
		var released atomic.Int32
		block := testhost.GPUAlloc(size+2*margin, k == pooledGPU)
		s.gpu, s.letGo = block+margin, func() {
			if released.Add(1) == 2 {
				testhost.GPUFree(block)
			}
		}
		s.Region, err = engine.RegisterGPU(s.gpu, size, s.letGo)
	case oneFile:
		if err = s.createFiles(dir, []int64{0, size}); err == nil {
			s.Region, err = engine.RegisterFile(s.files[0])
		}
	case fileSet:
		// Cubes give files from a few bytes to a twelfth of the whole.
		var starts []int64
		for i := range int64(fileSetFiles + 1) {
			starts = append(starts, size*i*i*i/(fileSetFiles*fileSetFiles*fileSetFiles))
		}
		if err = s.createFiles(dir, starts); err == nil {
			s.Region, err = engine.RegisterFiles(storeFiles{s})
		}
	}
	return s, err
}

func (s *store) createFiles(dir string, starts []int64) error {
	s.starts = starts
	for i := range starts[1:] {
		file, err := os.CreateTemp(dir, "")
		if err != nil {
			return err
		}
		s.files = append(s.files, file)
		if err := errors.Join(os.Remove(file.Name()), file.Truncate(starts[i+1]-starts[i])); err != nil {
			return err
		}
	}
	return nil
}

type storeFiles struct{ *store }

func (f storeFiles) Size() int64             { return f.starts[len(f.files)] }
func (f storeFiles) Release(headrace.Extent) {}
func (f storeFiles) Acquire(offset int64) (headrace.Extent, error) {
	for i, file := range f.files {
		if offset < f.starts[i+1] {
			return headrace.Extent{FD: int(file.Fd()), Start: f.starts[i], Size: f.starts[i+1] - f.starts[i]}, nil
		}
	}
	return headrace.Extent{}, io.EOF
}

func (s *store) access(call func(*os.File, []byte, int64) (int, error), b []byte, offset int64) {
	for i, file := range s.files {
		from, to := max(offset, s.starts[i]), min(offset+int64(len(b)), s.starts[i+1])
		if from < to {
			if _, err := call(file, b[from-offset:to-offset], from-s.starts[i]); err != nil {
				panic(err)
			}
		}
	}
}

func (s *store) put(offset int64, b []byte) {
	if s.gpu != 0 {
		testhost.GPUPut(s.gpu+uintptr(offset), b)
	} else if s.files == nil {
		copy(s.memory[offset:], b)
	}
	s.access((*os.File).WriteAt, b, offset)
}

func (s *store) get(offset, length int64) []byte {
	b := make([]byte, length)
	if s.gpu != 0 {
		testhost.GPUGet(s.gpu+uintptr(offset), b)
	} else if s.files == nil {
		copy(b, s.memory[offset:])
	}
	s.access((*os.File).ReadAt, b, offset)
	return b
}

func (s *store) all() []byte     { return s.get(0, s.Size()) }
func (s *store) fill(value byte) { s.put(0, bytes.Repeat([]byte{value}, int(s.Size()))) }

func (s *store) holdsOnly(value byte) bool {
	return bytes.Count(s.all(), []byte{value}) == int(s.Size())
}

func (s *store) holdsPattern(seed uint64) bool { return bytes.Equal(s.all(), pattern(seed, s.Size())) }

func (s *store) discard() {
	if s.letGo != nil {
		s.letGo()
	}
	for _, file := range s.files {
		_ = file.Close()
	}
}

func pattern(seed uint64, size int64) []byte {
	// A prime period keeps a misplaced copy from matching, and is quick to make.
	period := make([]byte, 65521)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(period)
	return bytes.Repeat(period, int(size)/len(period)+1)[:size]
}
