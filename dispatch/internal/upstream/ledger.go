package upstream

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A ledger holds the hashes of the chunks that have been downloaded, so that a
// later run can tell them from holes and torn writes. Nothing in it is believed
// until the bytes on the disk have been hashed again, so it is never synced, and
// a failure to write it only costs that run a download.
//
// It is ledgerHeader and then records: a file's key, a chunk's number or a mark,
// a hash, and a checksum of those.
type ledger struct {
	open func(flags int) (*os.File, error)

	mu   sync.Mutex
	file *os.File // from the first note on
	// isSound means that the file can be appended to.
	isSound bool
}

const (
	ledgerHeader = "headrace ledger 1\n"
	recordSize   = 16 + 8 + 16 + 8

	// markChecked says that the chunks noted so far passed the check of the whole file.
	markChecked = math.MaxUint64
	// markWrong says that they failed it.
	markWrong = math.MaxUint64 - 1
)

// A fileKey stands for a path, a size and a pin.
type fileKey = manifest.Hash

func (f *File) key() fileKey {
	return manifest.Sum(fmt.Appendf(nil, "%q %d %q", f.Path, f.Size, f.Pin))
}

func appendRecord(to []byte, key fileKey, number uint64, hash manifest.Hash) []byte {
	start := len(to)
	to = append(binary.BigEndian.AppendUint64(append(to, key[:]...), number), hash[:]...)
	return binary.BigEndian.AppendUint64(to, xxh3.Hash(to[start:]))
}

// load gives files what is known of them. It writes the ledger anew if that is
// damaged, or mostly about other files.
func (l *ledger) load(files []*fileState) {
	stored, err := l.open(os.O_RDONLY)
	if err != nil {
		return
	}
	defer stored.Close()
	records, whole := readLedger(bufio.NewReader(stored), files)
	live := int64(0)
	for _, f := range files {
		live += int64(len(f.hashes)) + 1
	}
	if l.isSound = whole && records <= 2*live+spareRecords; !l.isSound {
		for _, f := range files {
			l.noteAll(f)
		}
	}
}

// spareRecords lets pulls of different parts of a source share a ledger.
const spareRecords = 1 << 20

func readLedger(from io.Reader, files []*fileState) (records int64, whole bool) {
	header := make([]byte, len(ledgerHeader))
	if _, err := io.ReadFull(from, header); err != nil || string(header) != ledgerHeader {
		return 0, false
	}
	byKey := make(map[fileKey]*fileState, len(files))
	for _, f := range files {
		byKey[f.key] = f
	}
	for record := make([]byte, recordSize); ; records++ {
		if _, err := io.ReadFull(from, record); err != nil {
			return records, err == io.EOF
		}
		if binary.BigEndian.Uint64(record[40:]) != xxh3.Hash(record[:40]) {
			return records, false
		}
		switch f, number := byKey[fileKey(record[:16])], binary.BigEndian.Uint64(record[16:]); {
		case f == nil:
		case number == markWrong:
			clear(f.hashes)
			f.passed = false
		case number == markChecked:
			// The mark names its hashes, since records may have been lost or mixed with another pull's.
			f.passed = manifest.Hash(record[24:40]) == sumOf(f.hashes)
		case number < uint64(len(f.hashes)):
			f.hashes[number], f.passed = manifest.Hash(record[24:40]), false
		}
	}
}

func sumOf(hashes []manifest.Hash) manifest.Hash {
	sum := xxh3.New()
	for i := range hashes {
		_, _ = sum.Write(hashes[i][:])
	}
	return sum.Sum128().Bytes()
}

func (l *ledger) note(f *fileState, number uint64, hash manifest.Hash) {
	l.write(appendRecord(make([]byte, 0, recordSize), f.key, number, hash))
}

func (l *ledger) noteAll(f *fileState) {
	var records []byte
	for number, hash := range f.hashes {
		if hash != unknown {
			records = appendRecord(records, f.key, uint64(number), hash)
		}
	}
	if f.passed {
		records = appendRecord(records, f.key, markChecked, sumOf(f.hashes))
	}
	l.write(records)
}

func (l *ledger) write(records []byte) {
	if len(records) == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file == nil {
		flags := os.O_WRONLY
		if !l.isSound {
			flags, records = flags|os.O_CREATE|os.O_TRUNC, append([]byte(ledgerHeader), records...)
		}
		if l.file, _ = l.open(flags); l.file == nil {
			return
		}
	}
	_, _ = l.file.Write(records)
}

func (l *ledger) close() {
	if l.file != nil {
		_ = l.file.Close()
	}
}
