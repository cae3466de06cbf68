package store

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// maxGap bounds the hole that a part may leave in dataFile, which not every file system keeps for free.
const maxGap = 256

// A PartDraft is a part that is being written. Until Commit, an earlier part of its number stands.
type PartDraft struct {
	spool
	upload    *Upload
	part      Part
	committed bool
}

// NewPart begins a part of exactly size bytes.
func (u *Upload) NewPart(number int, size int64) (*PartDraft, error) {
	d, err := u.place(number, size)
	if err != nil {
		return nil, err
	}
	if err := d.expect(d.part.offset(), size); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// place gives a part its room in dataFile if it fits and nothing else is there, and otherwise a file of its own.
func (u *Upload) place(number int, size int64) (*PartDraft, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.over {
		return nil, errNoUpload
	}
	if u.stride == 0 && (number == 1 || size >= MinPartSize) {
		u.stride = size
	}
	d := &PartDraft{upload: u, part: Part{Number: number, Size: size, File: rand.Text()}}
	flags := unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL
	if _, taken := u.parts[number]; !taken && !u.writing[number] && size <= u.stride && number <= len(u.parts)+len(u.writing)+maxGap {
		d.part.File, d.part.Stride, flags = dataFile, u.stride, unix.O_WRONLY
	}
	file, err := u.dir.file(d.part.File, flags)
	if absent(err) {
		return nil, errNoUpload
	} else if err != nil {
		return nil, err
	}
	if d.part.File == dataFile {
		u.writing[number] = true
	}
	d.file = file
	return d, nil
}

// Commit takes the digests of a Part, and returns once the part is on disk.
func (d *PartDraft) Commit(digests Part) (Part, error) {
	u, part := d.upload, d.part
	part.MD5, part.Checksum, part.Term, part.Modified = digests.MD5, digests.Checksum, digests.Term, time.Now()
	if d.offset != d.end {
		return Part{}, errSize
	}
	err := fsync(int(d.file.Fd()))
	if err == nil && part.File != dataFile {
		err = fsync(int(u.dir))
	}
	if err != nil {
		return Part{}, err
	}
	log, err := u.dir.file(logFile, unix.O_WRONLY)
	if absent(err) {
		return Part{}, errNoUpload
	} else if err != nil {
		return Part{}, err
	}
	defer log.Close()
	old, err := u.enter(log, part)
	if d.committed = err == nil; d.committed {
		err = fsync(int(log.Fd())) // outside the lock, for which other parts wait
	}
	if err == nil && old.File != "" && old.File != dataFile {
		_ = u.dir.unlink(old.File)
	}
	return part, err
}

// enter returns the part that this one replaces.
func (u *upload) enter(log *os.File, part Part) (old Part, err error) {
	line, err := json.Marshal(part)
	if err != nil {
		return old, err
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.over {
		return old, errNoUpload
	} else if _, err := log.WriteAt(append(line, '\n'), u.logSize); err != nil {
		return old, err
	}
	u.logSize += int64(len(line)) + 1
	old, u.parts[part.Number] = u.parts[part.Number], part
	if part.File == dataFile {
		delete(u.writing, part.Number) // before the answer, which Complete may follow at once
	}
	return old, nil
}

// Close discards the part, unless it was committed.
func (d *PartDraft) Close() {
	u := d.upload
	if d.file.Close(); d.committed {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if d.part.File == dataFile {
		delete(u.writing, d.part.Number)
	} else {
		_ = u.dir.unlink(d.part.File)
	}
}

// Complete makes the object of the parts that choose picks from those that have
// arrived, and ends the upload. If it fails, the upload can go on.
func (u *Upload) Complete(condition Condition, choose func(map[int]Part) ([]Part, Attributes, error)) (Info, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.over {
		return Info{}, errNoUpload
	}
	parts, attributes, err := choose(u.parts)
	if err != nil {
		return Info{}, err
	}
	attributes.Headers, attributes.UploadID = u.Headers, u.ID
	var size int64
	// No part may be arriving in a file that becomes an object, and none may be cut off in case this fails.
	inPlace := len(u.writing) == 0 && len(parts) == len(u.parts)
	for _, part := range parts {
		inPlace = inPlace && part.File == dataFile && part.offset() == size
		size += part.Size
		if last := len(attributes.Parts) - 1; last >= 0 && attributes.Parts[last].Size == part.Size {
			attributes.Parts[last].Count++
		} else {
			attributes.Parts = append(attributes.Parts, Run{1, part.Size})
		}
	}

	var draft *Draft
	if inPlace {
		if draft, err = u.adoptData(condition); err != nil {
			return Info{}, err
		}
		defer draft.file.Close()
		err = draft.file.Truncate(size) // a failed attempt may have written more
	} else {
		// The kernel copies the parts, so the draft itself is given no bytes.
		if draft, err = u.bucket.NewDraft(u.Key, 0, condition); err != nil {
			return Info{}, err
		}
		defer draft.Close()
		for i := 0; i < len(parts) && err == nil; i++ {
			err = u.appendPart(draft, parts[i])
		}
	}
	if err != nil {
		return Info{}, err
	}
	info, err := draft.Commit(attributes)
	if draft.published {
		// Were dataFile to come back after a crash, a part could be written into the object.
		err = errors.Join(err, fsync(int(u.dir)))
		u.end()
	}
	return info, err
}

func (u *Upload) adoptData(condition Condition) (*Draft, error) {
	if err := u.bucket.admit(u.Key, condition); err != nil {
		return nil, err
	}
	file, err := u.dir.file(dataFile, unix.O_RDWR)
	return &Draft{spool: spool{file: file}, bucket: u.bucket, key: u.Key, condition: condition, dir: u.dir, name: dataFile}, err
}

// appendPart leaves the copy to the kernel, which shares the blocks where it can.
func (u *Upload) appendPart(draft *Draft, part Part) error {
	file, err := u.dir.file(part.File, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Seek(part.offset(), io.SeekStart); err != nil {
		return err
	}
	_, err = io.CopyN(draft.file, file, part.Size)
	startWriteback(int(draft.file.Fd()), 0, 0)
	return err
}
