package dirsink

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// A writer handles a file of one chunk by itself, in four system calls when it
// is new. Larger files are shared with the other writers.
type writer struct {
	*Sink
	stage, dest *fsys.Cursor
	salvage     []*fsys.Cursor
	scratch     []byte
}

// NewWriter returns a writer for one worker.
func (s *Sink) NewWriter() pipeline.Writer {
	w := &writer{Sink: s, stage: fsys.NewCursor(s.home.stage, fsys.Create), dest: fsys.NewCursor(s.home.outer, fsys.Search)}
	for _, fd := range s.salvaged {
		w.salvage = append(w.salvage, fsys.NewCursor(fd, fsys.Search))
	}
	return w
}

func (w *writer) Close() {
	w.stage.Close()
	w.dest.Close()
	for _, cursor := range w.salvage {
		cursor.Close()
	}
}

func (w *writer) isLarge(index int32) bool { return w.table.listed[index].Size > manifest.ChunkSize }

func (w *writer) Reuse(ctx context.Context, chunk pipeline.Chunk) (reused bool, err error) {
	switch {
	case w.vouched:
		return true, nil
	case w.found[chunk.Entry] == 0:
	case w.isLarge(chunk.Entry):
		reused, err = w.reuseLarge(ctx, chunk)
	default:
		reused, err = w.reuseSmall(chunk)
	}
	if !reused && err == nil {
		return w.reuseSalvage(ctx, chunk)
	}
	return reused, w.fail("write", chunk.Entry, err)
}

func (w *writer) reuseSalvage(ctx context.Context, chunk pipeline.Chunk) (bool, error) {
	for _, cursor := range w.salvage {
		dir, name := w.table.place(chunk.Entry)
		fd, err := cursor.Open(dir)
		if err != nil {
			continue
		}
		fd, _ = fsys.OpenBelow(fd, name, unix.O_RDONLY) // a snapshot in the Hub's cache is links
		data, ok := w.verified(fd, chunk)
		if fsys.Close(fd); ok {
			return true, w.Write(ctx, chunk, data)
		}
	}
	return false, nil
}

func (w *writer) Write(ctx context.Context, chunk pipeline.Chunk, data []byte) error {
	if err := w.home.lease.Check(); err != nil {
		return w.fail("write", chunk.Entry, err)
	}
	if w.isLarge(chunk.Entry) {
		return w.fail("write", chunk.Entry, w.writeLarge(ctx, chunk, data))
	}
	return w.fail("write", chunk.Entry, w.writeSmall(chunk.Entry, data))
}

// read returns a range of a file in the scratch buffer, or nil if it cannot.
func (w *writer) read(fd int, offset int64, length int32) []byte {
	if w.scratch == nil {
		w.scratch = make([]byte, manifest.ChunkSize)
	}
	if n, err := fsys.ReadAt(fd, w.scratch[:length], offset); err != nil || n < int(length) {
		return nil
	}
	return w.scratch[:length]
}

// verified returns the chunk if the file has it. One that cannot be read has nothing.
func (w *writer) verified(fd int, chunk pipeline.Chunk) (data []byte, ok bool) {
	if fd == fsys.None {
		return nil, false
	}
	data = w.read(fd, chunk.Offset, chunk.Length)
	return data, data != nil && manifest.Sum(data) == chunk.Hash
}

// openOld returns the file that is in DEST, or None.
func (w *writer) openOld(index int32) int {
	if w.found[index]&inDest == 0 {
		return fsys.None
	}
	if w.home.layout == inStore {
		fd, _ := w.openFinal(index)
		return fd
	}
	dir, name := w.table.place(index)
	fd, _ := w.dest.OpenFile(dir, name, unix.O_RDONLY, 0)
	return fd
}

func (w *writer) openStaged(index int32, flags int, mode uint32) (int, error) {
	dir, name := w.table.place(index)
	return w.stage.OpenFile(dir, name, flags, mode)
}

func (w *writer) reuseSmall(chunk pipeline.Chunk) (bool, error) {
	index := chunk.Entry
	old := w.openOld(index)
	data, ok := w.verified(old, chunk)
	fsys.Close(old)
	switch {
	case ok && w.found[index]&keepable != 0:
		return true, nil
	case ok:
		return true, w.writeSmall(index, data)
	case w.found[index]&inStage == 0:
		return false, nil
	}
	fd, err := w.openStaged(index, unix.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	if _, ok := w.verified(fd, chunk); !ok {
		fsys.Close(fd)
		return false, nil
	}
	return true, w.finish(index, fd, w.conform(index, fd))
}

func (w *writer) writeSmall(index int32, data []byte) error {
	mode, resumed := w.table.listed[index].Mode, w.found[index]&inStage != 0
	flags := unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL
	if resumed {
		flags = unix.O_WRONLY
	}
	fd, err := w.openStaged(index, flags, uint32(mode))
	if err != nil {
		return err
	}
	if err = fsys.WriteAt(fd, data, 0); err == nil {
		if resumed {
			err = w.conform(index, fd)
		} else if !w.modeSticks[mode].Load() {
			err = w.learnMode(fd, mode)
		}
	}
	return w.finish(index, fd, err)
}

// learnMode sets the mode of a new file, unless its creation did. Whether it
// does depends on the umask or a default ACL, which all staged files share.
func (w *writer) learnMode(fd int, mode uint16) error {
	if info, err := fsys.Stat(fd); err == nil && info.Permissions() == uint32(mode) {
		w.modeSticks[mode].Store(true)
		return nil
	}
	return fsys.Chmod(fd, uint32(mode))
}

// conform gives a file its size and mode.
func (w *writer) conform(index int32, fd int) error {
	entry := &w.table.listed[index]
	if w.found[index]&inStage != 0 {
		if err := fsys.Retry(func() error { return unix.Ftruncate(fd, entry.Size) }); err != nil {
			return err
		}
	}
	return fsys.Chmod(fd, uint32(entry.Mode))
}

// finish closes a staged file. Unless err is set, it is whole and ready for the commit.
func (w *writer) finish(index int32, fd int, err error) error {
	entry := &w.table.listed[index]
	if err == nil {
		err = fsys.SetModTime(fd, entry.ModTime)
	}
	if err == nil {
		err = w.syncer.add(fd, entry.Size)
	}
	if closeErr := unix.Close(fd); err == nil { // NFS reports failed writes here
		err = closeErr
	}
	if w.found[index]&keepable != 0 {
		w.table.actions[index] = w.table.actions[index]&setAside | install
	}
	return err
}
