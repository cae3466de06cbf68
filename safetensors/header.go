package safetensors

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

const (
	// PrefixSize is the length of the number that starts a file.
	PrefixSize = 8
	// MaxHeader is the most bytes of JSON in a header or an index.
	MaxHeader = 100_000_000

	metadataKey = "__metadata__"
)

// ErrFormat means that a header or an index breaks the format or its limits.
var ErrFormat = errors.New("not valid safetensors")

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrFormat, fmt.Errorf(format, args...))
}

// A Header describes one file.
type Header struct {
	// Entries are in the order of their bytes.
	Entries []Entry
	// Metadata is nil if the file has none.
	Metadata map[string]string
}

// An Entry is a tensor whose bytes are from Begin up to End of its file.
type Entry struct {
	Tensor
	Begin, End int64
}

// ReadHeader reads the header of a file of fileSize bytes.
func ReadHeader(file io.ReaderAt, fileSize int64) (*Header, error) {
	from, prefix := io.NewSectionReader(file, 0, fileSize), make([]byte, max(min(fileSize, PrefixSize), 0))
	if _, err := io.ReadFull(from, prefix); err != nil {
		return nil, err
	}
	length, err := HeaderLength(prefix, fileSize)
	if err != nil {
		return nil, err
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(from, text); err != nil {
		return nil, err
	}
	return ParseHeader(text, fileSize)
}

// HeaderLength returns how many bytes of JSON follow a file's prefix.
func HeaderLength(prefix []byte, fileSize int64) (int64, error) {
	if len(prefix) < PrefixSize || fileSize < PrefixSize {
		return 0, malformed("the file has only %d bytes", fileSize)
	}
	switch length := binary.LittleEndian.Uint64(prefix); {
	case string(prefix[:PrefixSize]) == "version ":
		return 0, malformed("it is a Git LFS pointer; fetch the file with `git lfs pull`")
	case length > MaxHeader:
		return 0, malformed("its first bytes announce a header of %d bytes, over the limit of %d", length, MaxHeader)
	case int64(length) > fileSize-PrefixSize:
		return 0, malformed("the file of %d bytes ends within its header of %d", fileSize, length)
	default:
		return int64(length), nil
	}
}

// ParseHeader reads the JSON of a file of fileSize bytes. It takes what the
// reference reader takes, but for duplicate keys and dimensions of 2^63 or more.
func ParseHeader(text []byte, fileSize int64) (*Header, error) {
	h, w, seen := new(Header), newWalker(text), map[string]bool{}
	w.object(func(key string) {
		w.once(key, seen[key])
		switch seen[key] = true; {
		case w.err != nil:
		case key != metadataKey:
			h.Entries = append(h.Entries, readEntry(w, key))
		case w.peek() == 'n':
			w.skip()
		default:
			h.Metadata = w.texts()
		}
	})
	if w.err != nil {
		return nil, malformed("the header: %w", w.err)
	}
	if err := h.place(PrefixSize+int64(len(text)), fileSize); err != nil {
		return nil, malformed("%w", err)
	}
	return h, nil
}

var entryFields = []string{"dtype", "shape", "data_offsets"}

// readEntry also takes the forms that the reference reader gets from its JSON
// library: the fields as an array, and a dtype as {"F32": null}.
func readEntry(w *walker, name string) Entry {
	entry := Entry{Tensor: Tensor{Name: name}}
	var offsets []int64
	var seen [3]bool
	field := func(index int) {
		w.once(entryFields[index], seen[index])
		switch seen[index] = true; index {
		case 0:
			entry.DType = readDType(w)
		case 1:
			entry.Shape = w.counts()
		case 2:
			offsets = w.counts()
		}
	}
	if next := 0; w.peek() == '[' {
		w.array(func() {
			field(min(next, len(seen)-1))
			next++
		})
	} else {
		w.object(func(key string) {
			if index := slices.Index(entryFields, key); index >= 0 {
				field(index)
			} else {
				w.skip()
			}
		})
	}
	if missing := slices.Index(seen[:], false); missing >= 0 {
		w.fail(fmt.Errorf("it has no %s", entryFields[missing]))
	} else if len(offsets) != 2 {
		w.fail(errors.New("its data_offsets are not a pair"))
	}
	if w.err != nil {
		w.err = fmt.Errorf("tensor %.200q: %w", name, w.err)
		return entry
	}
	entry.Begin, entry.End = offsets[0], offsets[1]
	return entry
}

func readDType(w *walker) (dtype DType) {
	if w.peek() != '{' {
		return DType(w.text())
	}
	seen := false
	w.object(func(key string) {
		w.once("dtype", seen)
		if dtype, seen = DType(key), true; w.expect('n', "null") {
			w.skip()
		}
	})
	return dtype
}

// place checks that the tensors fill the file from start on, and makes their
// offsets the file's.
func (h *Header) place(start, fileSize int64) error {
	slices.SortStableFunc(h.Entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Begin, b.Begin), cmp.Compare(a.End, b.End)) })
	end := int64(0)
	for i := range h.Entries {
		e := &h.Entries[i]
		switch size, err := e.Size(); {
		case err != nil:
			return err
		case e.Begin != end:
			return fmt.Errorf("tensor %.200q starts at %d, but the data before it ends at %d", e.Name, e.Begin, end)
		case e.End-e.Begin != size:
			return fmt.Errorf("tensor %.200q lies from %d to %d, but its dtype and shape take %d bytes", e.Name, e.Begin, e.End, size)
		}
		end, e.Begin, e.End = e.End, start+e.Begin, start+e.End
	}
	if have := fileSize - start; end > have {
		return fmt.Errorf("the file is cut short: its tensors take %d bytes, and it has %d", end, have)
	} else if end < have {
		return fmt.Errorf("the file has %d bytes after its last tensor", have-end)
	}
	return nil
}
